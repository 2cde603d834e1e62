"""One GPU: look at it, decide, reserve its memory and pace its batches."""
