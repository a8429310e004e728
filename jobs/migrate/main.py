"""Creates or upgrades the schema. Run it before each deployment."""

from onceward.cloud_run.jobs import migrate

if __name__ == "__main__":
    migrate()
