"""The Google back end. Nothing here opens a connection until it is used."""

from onceward.storage.ports import Backend


def connect_google(database: str) -> Backend:
    from onceward.backends.google.pubsub import PubSubTopic
    from onceward.backends.google.settings import GoogleSettings
    from onceward.backends.google.spanner import SpannerStore
    from onceward.backends.google.tasks import TasksQueue

    settings = GoogleSettings.load()
    return Backend(
        SpannerStore(database),
        queue=TasksQueue(settings),  # never None: that would mean that workers poll
        run_ends=PubSubTopic(settings.run_ends_topic) if settings.run_ends_topic else None,
        dead_letters=PubSubTopic(settings.dead_letter_topic) if settings.dead_letter_topic else None,
    )
