"""The live page, its JSON and the metrics, over HTTP."""
