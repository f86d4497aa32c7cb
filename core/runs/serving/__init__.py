"""What a run process does for its viewers: it hosts the folder, the socket and the links to its ranks."""
