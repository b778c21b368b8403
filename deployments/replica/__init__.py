"""A model replica, without Ray: the engine's thread, its watchdog and its cores."""
