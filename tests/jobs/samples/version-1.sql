-- A daemon's database at schema version 1, dumped after kill -9. Frozen: do not edit.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE jobs (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	id TEXT NOT NULL,
	kind TEXT NOT NULL,
	state TEXT NOT NULL,
	priority INTEGER NOT NULL,
	idempotency_key TEXT,
	output TEXT,
	cancel_requested BOOLEAN NOT NULL,
	attempts INTEGER NOT NULL,
	crashes INTEGER DEFAULT '0' NOT NULL,
	furthest DOUBLE DEFAULT '0' NOT NULL,
	owner TEXT,
	lease_expires_at DOUBLE,
	created_at DOUBLE NOT NULL,
	started_at DOUBLE,
	finished_at DOUBLE,
	revision BIGINT DEFAULT '0' NOT NULL,
	request JSON NOT NULL,
	progress JSON NOT NULL,
	warnings JSON NOT NULL,
	error JSON,
	phases JSON NOT NULL,
	throughput JSON NOT NULL,
	result JSON
);
INSERT INTO "jobs" VALUES(1,'846d5ad78d6b4ba09f1742d1d2db900e','convert','succeeded',0,'first','/data/out/first/',0,1,0,1.0,NULL,NULL,1.79820541995674848556e+09,1.79820542005199337002e+09,1.79820542100901889798e+09,8,'{"kind": "convert", "source": "/data/run", "tag": null, "tp_patterns": null, "destination": "/data/out/first", "format": "universal", "dp": null, "stage": null, "dtype": null, "max_shard_size": null, "trainable_only": false, "strip_prefix": null, "bare": false, "bundle": false, "set_latest": false, "if_needed": false, "overwrite": false}','{"phase": "check the rest", "done": 48, "total": 48, "unit": "bytes", "rate": 358.2337615753951, "eta_seconds": 0.0, "counters": {}}','[]',NULL,'[{"name": "plan", "seconds": 0.624}, {"name": "convert", "seconds": 0.128}, {"name": "check", "seconds": 0.019}, {"name": "check the rest", "seconds": 0.016}, {"name": "commit", "seconds": 0.047}]','[{"seconds": 0.62, "phase": "plan", "unit": "tasks", "rate": 0.0}, {"seconds": 0.88, "phase": "check the rest", "unit": "bytes", "rate": 874.49}]','{"source": "/data/run/global_step3", "destination": "/data/out/first", "format": "universal", "step": 3, "if_needed": false, "folder": "/data/out/first", "converted": true, "files": 60, "bytes": 104342, "stats": {"seconds": 0.898, "bytes_read": 132373, "bytes_written": 104342, "requests": 88, "tasks": 4, "skipped_tasks": 0, "phases": [{"name": "plan", "seconds": 0.624}, {"name": "convert", "seconds": 0.128}, {"name": "check", "seconds": 0.019}, {"name": "check the rest", "seconds": 0.016}, {"name": "commit", "seconds": 0.047}]}}');
INSERT INTO "jobs" VALUES(2,'cf6bf05458c34b499c49fcc9c787b920','inspect','failed',5,'59737655c88543e49fa284f6f15e1f53',NULL,0,1,0,0.0,NULL,NULL,1.79820542102366232872e+09,1.79820542103899264334e+09,1.79820542106800079348e+09,2,'{"kind": "inspect", "source": "/data/run/missing", "tag": null, "tp_patterns": null, "tensors": false}','{"phase": "plan", "done": 0, "total": 1, "unit": "tasks", "rate": 0.0, "eta_seconds": null, "counters": {}}','[]','{"type": "urn:shardmill:job-failed", "title": "Job failed", "detail": "/data/run/missing does not exist or is empty; check the location", "field": null}','[]','[]',NULL);
INSERT INTO "jobs" VALUES(3,'39a0fc4c65824098a41cf1e220b08fbe','convert','running',0,'9bac6779b21e4f22a311f3c32354a3fc','/data/out/second/',0,1,0,0.0,'node/127.0.0.1:43223',1.79820545113100576403e+09,1.798205421105506897e+09,1.79820542113100576399e+09,NULL,1,'{"kind": "convert", "source": "/data/run", "tag": null, "tp_patterns": null, "destination": "/data/out/second", "format": "universal", "dp": null, "stage": null, "dtype": null, "max_shard_size": null, "trainable_only": false, "strip_prefix": null, "bare": false, "bundle": false, "set_latest": false, "if_needed": false, "overwrite": false}','{"phase": "queued", "done": 0, "total": 0, "unit": "tasks", "rate": 0.0, "eta_seconds": null, "counters": {}}','[]',NULL,'[]','[]',NULL);
CREATE UNIQUE INDEX jobs_by_id ON jobs (id);
CREATE UNIQUE INDEX jobs_by_idempotency_key ON jobs (idempotency_key);
CREATE INDEX jobs_by_state ON jobs (state, seq);
CREATE INDEX jobs_by_kind ON jobs (kind, seq);
CREATE INDEX jobs_by_state_and_kind ON jobs (state, kind, seq);
CREATE INDEX jobs_by_finish ON jobs (finished_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',3);
COMMIT;
