//! The C layouts of libibverbs and librdmacm.
