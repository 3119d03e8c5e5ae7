"""A reader for each file format, and one for objects in memory."""
