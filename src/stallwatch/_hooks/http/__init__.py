"""One hook for each HTTP library. They are thin: `exchange` has all that they share."""
