"""The release's keys and fields. More may come, but none of these may go."""

GPU_STATUS = """index uuid state reason held_bytes engine attempts shortfall_bytes own_utilization
    other_utilization simulated"""
HOLD = "name note command for_job started_at expires_at simulated gpus"
LISTED_GPU = """index uuid name total_bytes free_bytes utilization processes error free reason
    simulated"""
JOB_REPORT = """version outcome exit_code waited_seconds runtime_seconds gpus leaked_bytes simulated
    notes"""
GPU_REPORT = """uuid peak_bytes peak_percent_of_headroom mean_utilization shortfall_bytes
    headroom_bytes method keeper_bytes leaked_bytes neighbours"""


def missing(names, present):
    return [name for name in names.split() if name not in present]
