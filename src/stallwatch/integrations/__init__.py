"""One module for each outside library. Each has one public name, `instrument`."""
