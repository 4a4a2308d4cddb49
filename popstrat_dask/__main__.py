"""`python -m popstrat_dask` is `popstrat`."""

from popstrat_dask.cli import main

if __name__ == "__main__":
    main()
