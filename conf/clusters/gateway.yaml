# A cluster from Dask Gateway. The login comes from Dask's own configuration.
# Its image needs the same popstrat-dask as the client, and the store must be at a URL.
kind: gateway
min_workers: 1
max_workers: 32
# address: https://gateway.example.org  # default: gateway.address in Dask's configuration
# options:  # whichever your gateway offers
#   worker_memory: 4
