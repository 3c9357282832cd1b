"""Models as users write them, and their translation to a function of one free vector."""
