"""The examples in the OpenAPI document. A test validates each."""

from typing import Any

_CHECKPOINT = "runs/gpt2/checkpoints"
_DATASET = "data/corpus_text_document"

_WATCH: dict[str, Any] = {"destination": "eval/step-{step}", "format": "hf", "keep": 3}

REQUESTS: dict[str, dict[str, Any]] = {
    kind: {"kind": kind, **fields}
    for kind, fields in {
        "convert": {
            "source": _CHECKPOINT,
            "destination": f"{_CHECKPOINT}/universal",
            "format": "universal",
        },
        "inspect": {"source": _CHECKPOINT},
        "verify": {"source": _CHECKPOINT, "converted": f"{_CHECKPOINT}/universal"},
        "preprocess": {
            "source": "data/corpus.jsonl",
            "destination": "data/corpus",
            "tokenizer": "tokenizers/gpt2/tokenizer.json",
        },
        "merge": {"source": "data/parts", "destination": _DATASET},
        "analyze": {"source": _DATASET, "destination": "data/analysis"},
        "watch": {"source": _CHECKPOINT, **_WATCH},
    }.items()
}

JOB = {
    "id": "3f2b8c1e9a7d4e60b5c4d3e2f1a09876",
    "kind": "convert",
    "state": "running",
    "priority": 0,
    "labels": {"run": "gpt2"},
    "parent": None,
    "request": {
        **REQUESTS["convert"],
        "source": f"/data/{_CHECKPOINT}",
        "destination": f"/data/{_CHECKPOINT}/universal",
    },
    "progress": {
        "phase": "copy",
        "done": 600_000_000,
        "total": 1_500_000_000,
        "unit": "bytes",
        "rate": 600_000_000.0,
        "eta_seconds": 1.5,
        "counters": {},
    },
    "warnings": [],
    "error": None,
    "attempts": 1,
    "cancel_requested": False,
    "created_at": "2026-01-05T09:30:00.000Z",
    "started_at": "2026-01-05T09:30:00.010Z",
    "finished_at": None,
    "seconds_running": 1.05,
    "bytes_read": 600_000_000,
    "bytes_written": 600_000_000,
    "phases": [{"name": "plan", "seconds": 0.05}],
    "throughput": [{"seconds": 1.0, "phase": "copy", "unit": "bytes", "rate": 600_000_000.0}],
    "steps": [],
    "result": None,
}

_NEEDS_DP = "--format zero needs --dp, the number of data-parallel ranks"
PROBLEM = {
    "type": "about:blank",
    "title": "Unprocessable Entity",
    "status": 422,
    "detail": _NEEDS_DP,
    "errors": [{"field": "dp", "detail": _NEEDS_DP}],
}
