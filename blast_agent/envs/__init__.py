"""Task descriptions, physics changes and stream files."""
