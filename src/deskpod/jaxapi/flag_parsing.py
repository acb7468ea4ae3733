"""Makes XLA parse `XLA_FLAGS`. XLA ends the process if it refuses one, so `standin.flag_check` starts one for this."""

PARSING = "deskpod: parsing"
CANNOT_PARSE = "deskpod: cannot parse"


def main() -> None:
    import resource  # late, since a job may have a module of that name

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    from jaxlib import xla_client  # late, since hosts import this file before JAX

    print(PARSING, flush=True)
    try:
        xla_client.CompileOptions()
    except Exception:  # jaxlib has changed, which says nothing about the flags
        print(CANNOT_PARSE)
