"""Jobs on the workers of a Dask cluster, with no disk shared between the machines."""
