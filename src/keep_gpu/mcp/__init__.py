"""The face for coding agents: tools over the Model Context Protocol."""
