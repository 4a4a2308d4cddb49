import asyncio
import socket

from distributed import Security
from tornado.iostream import SSLIOStream

from popstrat_dask.execution.tls import isolate_tls_errors


async def connect_streams(security):
    client_socket, server_socket = socket.socketpair()
    client_context = security.get_connection_args("client")["ssl_context"]
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    options = {"do_handshake_on_connect": False}
    client = SSLIOStream(client_context.wrap_socket(client_socket, **options))
    server = SSLIOStream(server_context.wrap_socket(server_socket, server_side=True, **options))
    await asyncio.gather(client.wait_for_handshake(), server.wait_for_handshake())
    await server.write(b"a")
    await client.read_bytes(1)
    return client, server


def test_broken_pipe_does_not_close_another_connection():
    async def read_after_broken_pipe():
        security = Security.temporary()
        broken_client, broken_server = await connect_streams(security)
        client, server = await connect_streams(security)
        broken_server.close()
        broken_client.write(b"b")
        assert broken_client.closed()
        pending_read = client.read_bytes(1)
        await server.write(b"c")
        result = await pending_read
        client.close()
        server.close()
        return result

    isolate_tls_errors()
    assert asyncio.run(asyncio.wait_for(read_after_broken_pipe(), 30)) == b"c"
