"""NetCDF files. `reader` reads one variable, and `store` presents a file as the dataset that xarray would make."""
