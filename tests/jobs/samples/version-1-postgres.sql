-- The first release's database, dumped by pg_dump after kill -9. Frozen: do not edit.
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.jobs (
    seq bigint NOT NULL,
    id text NOT NULL,
    kind text NOT NULL,
    state text NOT NULL,
    priority integer NOT NULL,
    idempotency_key text,
    output text,
    cancel_requested boolean NOT NULL,
    attempts integer NOT NULL,
    crashes integer DEFAULT 0 NOT NULL,
    furthest double precision DEFAULT '0'::double precision NOT NULL,
    owner text,
    lease_expires_at double precision,
    created_at double precision NOT NULL,
    started_at double precision,
    finished_at double precision,
    revision bigint DEFAULT '0'::bigint NOT NULL,
    request json NOT NULL,
    progress json NOT NULL,
    warnings json NOT NULL,
    error json,
    phases json NOT NULL,
    throughput json NOT NULL,
    result json
);
CREATE SEQUENCE public.jobs_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.jobs_seq_seq OWNED BY public.jobs.seq;
ALTER TABLE ONLY public.jobs ALTER COLUMN seq SET DEFAULT nextval('public.jobs_seq_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('1');
INSERT INTO public.jobs VALUES (1, '463e46c82f064872801ec0ee942dc775', 'convert', 'succeeded', 0, 'first', '/data/out/first/', false, 1, 0, 1, NULL, NULL, 1798542839.1420183, 1798542839.175627, 1798542839.706155, 9, '{"kind": "convert", "source": "/data/run", "tag": null, "tp_patterns": null, "destination": "/data/out/first", "format": "universal", "dp": null, "stage": null, "dtype": null, "max_shard_size": null, "trainable_only": false, "strip_prefix": null, "bare": false, "bundle": false, "set_latest": false, "if_needed": false, "overwrite": false}', '{"phase": "check the rest", "done": 48, "total": 48, "unit": "bytes", "rate": 927.8335330534362, "eta_seconds": 0.0, "counters": {}}', '[]', NULL, '[{"name": "plan", "seconds": 0.386}, {"name": "convert", "seconds": 0.063}, {"name": "check", "seconds": 0.002}, {"name": "check the rest", "seconds": 0.002}, {"name": "commit", "seconds": 0.029}]', '[{"seconds": 0.27, "phase": "plan", "unit": "tasks", "rate": 0.0}, {"seconds": 0.52, "phase": "check the rest", "unit": "bytes", "rate": 1007.24}]', '{"source": "/data/run/global_step3", "destination": "/data/out/first", "format": "universal", "step": 3, "if_needed": false, "folder": "/data/out/first", "converted": true, "files": 60, "bytes": 104470, "stats": {"seconds": 0.505, "bytes_read": 132373, "bytes_written": 104470, "requests": 88, "tasks": 4, "skipped_tasks": 0, "phases": [{"name": "plan", "seconds": 0.386}, {"name": "convert", "seconds": 0.063}, {"name": "check", "seconds": 0.002}, {"name": "check the rest", "seconds": 0.002}, {"name": "commit", "seconds": 0.029}]}}');
INSERT INTO public.jobs VALUES (2, '8408396bfe4541e490937ce780f57e99', 'inspect', 'failed', 5, 'k2', NULL, false, 1, 0, 0, NULL, NULL, 1798542839.714369, 1798542839.726842, 1798542839.777947, 2, '{"kind": "inspect", "source": "/data/run/missing", "tag": null, "tp_patterns": null, "tensors": false}', '{"phase": "plan", "done": 0, "total": 1, "unit": "tasks", "rate": 0.0, "eta_seconds": null, "counters": {}}', '[]', '{"type": "urn:shardmill:job-failed", "title": "Job failed", "detail": "/data/run/missing does not exist or is empty; check the location", "field": null}', '[]', '[]', NULL);
INSERT INTO public.jobs VALUES (3, '1e9255eab6f44ab7a1f001458852cac4', 'convert', 'running', 0, 'k3', '/data/out/second/', false, 1, 0, 0, 'node/127.0.0.1:33681', 1798542870.337944, 1798542839.7950816, 1798542839.811693, NULL, 4, '{"kind": "convert", "source": "/data/run", "tag": null, "tp_patterns": null, "destination": "/data/out/second", "format": "universal", "dp": null, "stage": null, "dtype": null, "max_shard_size": null, "trainable_only": false, "strip_prefix": null, "bare": false, "bundle": false, "set_latest": false, "if_needed": false, "overwrite": false}', '{"phase": "plan", "done": 0, "total": 1, "unit": "tasks", "rate": 0.0, "eta_seconds": null, "counters": {}}', '[]', NULL, '[]', '[{"seconds": 0.39, "phase": "plan", "unit": "tasks", "rate": 0.0}]', NULL);
SELECT pg_catalog.setval('public.jobs_seq_seq', 3, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (seq);
CREATE INDEX jobs_by_finish ON public.jobs USING btree (finished_at);
CREATE UNIQUE INDEX jobs_by_id ON public.jobs USING btree (id);
CREATE UNIQUE INDEX jobs_by_idempotency_key ON public.jobs USING btree (idempotency_key);
CREATE INDEX jobs_by_kind ON public.jobs USING btree (kind, seq);
CREATE INDEX jobs_by_state ON public.jobs USING btree (state, seq);
CREATE INDEX jobs_by_state_and_kind ON public.jobs USING btree (state, kind, seq);
