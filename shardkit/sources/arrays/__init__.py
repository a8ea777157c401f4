"""Files of arrays: HDF5, NetCDF, Zarr, npy, npz and NIfTI."""
