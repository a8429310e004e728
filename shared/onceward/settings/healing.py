"""Healing's breakers, critic and cache, and the Redis that workers may share them through."""

from pydantic import Field, SecretStr

from onceward.settings.section import PositiveSeconds, Section


class HealingSettings(Section):
    redis_url: SecretStr | None = None
    """Unset, workers share their advice through the store."""
    redis_password: SecretStr | None = None
    redis_ca: str | None = None
    """The certificates to trust for rediss://, as PEM text or a path."""
    redis_timeout_seconds: PositiveSeconds = 0.25
    cache_bucket: str | None = None
    breaker_failures: int = Field(default=5, ge=1, le=1000)
    breaker_open_seconds: PositiveSeconds = 60
    breaker_probe_seconds: PositiveSeconds = 10
    breaker_idle_seconds: PositiveSeconds = 300
    breaker_patience_seconds: PositiveSeconds = 3600
    """How long a run waits for a source to come back."""
    learned_seconds: PositiveSeconds = 86400
    critic_timeout_seconds: PositiveSeconds = 10
    critic_calls_per_hour: int = Field(default=60, ge=0)
