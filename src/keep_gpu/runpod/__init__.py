"""Watch RunPod for GPUs and launch a pod, through its REST v2 API.

Only `rest` needs the `runpod` extra, so the command's help works without it.
"""
