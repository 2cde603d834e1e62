"""The keys and fields that have been released. More may come, but none of these may go."""

GPU_STATUS = """index uuid state reason held_bytes engine attempts shortfall_bytes own_utilization
    other_utilization simulated"""
HELD_GPU = f"{GPU_STATUS} promised_bytes"
_DESCRIPTION = """name pid uid user phase reason note command started_at held_since expires_at
    queue_position for_job borrows_from waiting_pids simulated gpus"""
HOLD = f"{_DESCRIPTION} state"
EVENT = f"{_DESCRIPTION} event time cause"
LISTED_GPU = """index uuid name total_bytes free_bytes utilization processes error free reason
    simulated activity real_utilization watts joules claims"""
PROCESS = "pid used_bytes user hold uid name is_work real_utilization"
CLAIM = "hold pid uid user held_bytes borrowed idle"
JOB_REPORT = """version name command queued_at started_at ended_at outcome exit_code waited_seconds
    runtime_seconds gpus leaked_bytes simulated notes"""
GPU_REPORT = """uuid peak_bytes peak_percent_of_headroom mean_utilization shortfall_bytes
    headroom_bytes method keeper_bytes leaked_bytes neighbours partial given"""
RECORD = """name kind command note host pid queued_at started_at ended_at outcome reason exit_code
    log gpus report simulated"""
USAGE = "usage by since until observed_seconds unobserved_seconds simulated"
FIGURES = """held_seconds idle_seconds used_seconds busy_seconds waited_seconds energy_joules
    unknown_seconds"""


def missing(names, present):
    return [name for name in names.split() if name not in present]
