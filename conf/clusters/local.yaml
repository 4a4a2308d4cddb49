# Worker processes on this machine, on loopback only and authenticated by a temporary TLS key.
kind: local
# workers: 4            # default: one for each core, or as many as --threads
# memory: 4GB           # for each worker; default: an equal fraction of the machine's
# scratch: /scratch/me  # where workers spill to disk
# dashboard_port: 8787  # needs bokeh; the URL is printed at startup
