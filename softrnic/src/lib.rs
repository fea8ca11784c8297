//! An RDMA network card made of software.
