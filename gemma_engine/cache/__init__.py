"""Who holds which page of the key-value cache. Integers only: the pages themselves are the runner's."""
