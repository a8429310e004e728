"""One sweep, by hand. The scheduled one is functions/sweep."""

from onceward.cloud_run.jobs import sweep

if __name__ == "__main__":
    sweep()
