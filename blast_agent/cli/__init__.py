"""The blast-agent command."""
