"""The import paths of the KeepGPU package, for programs written against it."""
