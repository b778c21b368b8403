"""From a step's plan to arrays, through programs that are compiled at load."""
