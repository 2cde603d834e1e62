"""The interface for coding agents: tools over the Model Context Protocol."""
