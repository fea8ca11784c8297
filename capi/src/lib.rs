//! libibverbs and librdmacm for unmodified programs.
