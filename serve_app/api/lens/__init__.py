"""The lens over HTTP: the `fields` that ask for it, the `columns` that it gives, and its own `route`."""
