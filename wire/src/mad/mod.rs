//! Management datagrams and the connection manager's messages.
