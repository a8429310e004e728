import logging
import re

from onceward.telemetry.logs import CloudFormatter
from onceward.util.redaction.logs import LOGGERS
from tests.infra.tools import ROOT

URL = "https://carrier.example/?key=PLANTED"


def test_every_logger_of_ours_is_filtered():
    names = set()
    for path in (ROOT / "shared/onceward").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "shared").with_suffix("").parts)
        for name in re.findall(r'getLogger\((__name__|"onceward[\w.]*")\)', path.read_text("utf-8")):
            names.add(module if name == "__name__" else name.strip('"'))
    assert names == set(LOGGERS)


def test_messages_and_tracebacks_are_redacted(caplog):
    logging.getLogger("onceward").error("no answer from %s", URL, exc_info=ValueError(URL))
    assert caplog.text.count("key=(hidden)") == 2
    assert "PLANTED" not in caplog.text


def test_on_cloud_run_other_loggers_are_redacted_too():
    record = logging.makeLogRecord({"name": "httpx", "msg": URL, "levelno": logging.INFO})
    assert "key=(hidden)" in CloudFormatter(None).format(record)
