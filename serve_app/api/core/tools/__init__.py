"""Tools that a reply may call, and the notations in which each family writes and reads its calls."""
