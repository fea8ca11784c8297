//! iWARP under a queue pair.
