//! iWARP: MPA, DDP and RDMAP.
