"""Evolution, the tuning loop, and the choice among finalists inside the network."""
