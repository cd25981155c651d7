"""What happens to an upload between a client's training and the server's `aggregate`."""
