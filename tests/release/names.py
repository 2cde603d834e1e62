"""The keys and fields that have been released. More may come, but none of these may go."""

GPU_STATUS = """index uuid state reason held_bytes engine attempts shortfall_bytes own_utilization
    other_utilization simulated"""
HELD_GPU = f"{GPU_STATUS} promised_bytes context_bytes used_by_program other_users taken leaving"
_DESCRIPTION = """name pid uid user phase reason note command started_at held_since expires_at
    queue_position for_job borrows_from waiting_pids simulated gpus version cause id waiting_jobs
    ends_when_done growing_since growth_error asked timeout_at idle_at due_stop loans"""
HOLD = f"{_DESCRIPTION} state"
ASKED = "count size seconds over_limit"
LOAN = "id kind phase pid command uuids need_bytes"
OTHER_USER = "uid user used_bytes"
ANY_EVENT = "event time host message"
EVENT = f"{ANY_EVENT} {_DESCRIPTION}"
LISTED_GPU = """index uuid name total_bytes free_bytes utilization processes error free reason
    simulated word activity real_utilization watts joules claims"""
PROCESS = "pid used_bytes user hold uid name job held_bytes since is_work real_utilization"
CLAIM = """hold pid uid user held_bytes borrowed borrows_from promised_bytes since idle is_job
    ends_at"""
ROW = """kind uuid index word reason key ends_at ends_by asleep_since waiting_jobs memory_bytes jobs
    name user uid pid phase note command expires_at borrows_from simulated"""
LINE = "hold user uid length requests job_owners waiters"
WAITER = "place since asked served_by key name user uid is_job reason note command simulated"
JOB_REPORT = """version name command queued_at started_at ended_at outcome exit_code waited_seconds
    runtime_seconds gpus leaked_bytes simulated notes"""
GPU_REPORT = """uuid peak_bytes peak_percent_of_headroom mean_utilization shortfall_bytes
    headroom_bytes method keeper_bytes leaked_bytes neighbours partial given"""
RECORD = """name kind command note host pid queued_at started_at ended_at outcome reason exit_code
    log gpus report simulated"""
JOB_RECORD = f"{RECORD} argv folder hold options error cause"
USAGE = """usage total by since until observed_seconds unobserved_seconds simulated estimated
    recorded_since"""
FIGURES = """held_seconds idle_seconds used_seconds busy_seconds waited_seconds energy_joules
    unknown_seconds"""


def missing(names, present):
    return [name for name in names.split() if name not in present]
