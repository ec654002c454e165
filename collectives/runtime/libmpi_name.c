/* An empty library that only lends its name, libmpi.so.12. See `_load_debians_mpich`. */
const char parallel_device_libmpi_name[] = "libmpi.so.12";
