-- Records are JSON, and times are Unix seconds.

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE tokens (sha256 TEXT PRIMARY KEY, expires_at BIGINT NOT NULL, uses_left BIGINT, host TEXT);
CREATE TABLE hosts (id TEXT PRIMARY KEY, key_sha256 TEXT NOT NULL UNIQUE, record TEXT NOT NULL);
CREATE TABLE marks (host TEXT NOT NULL, mark TEXT NOT NULL, PRIMARY KEY (host, mark));
CREATE TABLE clusters (name TEXT PRIMARY KEY, spec TEXT NOT NULL);
CREATE TABLE rollouts (id TEXT PRIMARY KEY, sequence BIGINT NOT NULL, header TEXT NOT NULL);
CREATE TABLE turns (rollout TEXT NOT NULL, place BIGINT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (rollout, place));
CREATE TABLE events (
    sequence BIGINT PRIMARY KEY, at BIGINT NOT NULL, actor TEXT NOT NULL, rollout TEXT NOT NULL, node TEXT NOT NULL, message TEXT NOT NULL
);
CREATE TABLE logs (
    sequence BIGINT PRIMARY KEY, at BIGINT NOT NULL, host TEXT NOT NULL, step TEXT NOT NULL, title TEXT NOT NULL, data BYTEA NOT NULL
);
CREATE INDEX logs_by_host ON logs (host, sequence);
CREATE INDEX logs_by_step ON logs (step);
CREATE TABLE saved_settings (host TEXT PRIMARY KEY, sealed BYTEA NOT NULL);
CREATE TABLE estate (kind TEXT NOT NULL, name TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (kind, name));
CREATE TABLE audit (
    sequence BIGINT PRIMARY KEY, at BIGINT NOT NULL, actor TEXT NOT NULL, rollout TEXT NOT NULL, node TEXT NOT NULL, message TEXT NOT NULL
);
CREATE INDEX audit_by_rollout ON audit (rollout, at);
CREATE TABLE users (key_sha256 TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE local_steps (step TEXT PRIMARY KEY, directory TEXT NOT NULL);
