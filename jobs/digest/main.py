"""Has the dead-letter function send the day's digest. Run it daily, in ONCEWARD_TIME_ZONE."""

from onceward.cloud_run.jobs import digest

if __name__ == "__main__":
    digest()
