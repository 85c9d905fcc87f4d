"""The life of an attempt, in SQL. Leases go by the database's clock."""

from typing import LiteralString

_NOW = "extract(epoch FROM clock_timestamp())::float8"
LIVE = f"status = 'running' AND lease_ends > {_NOW}"

ENQUEUE = """
WITH touched AS (
    INSERT INTO agl_runs (run) SELECT DISTINCT unnest(%(run)s::text[])
    ON CONFLICT (run) DO UPDATE SET position = excluded.position
)
INSERT INTO agl_rollouts (id, run, mode, step, "group", max_attempts, task, body)
SELECT * FROM unnest(
    %(id)b::text[], %(run)s::text[], %(mode)b::text[], %(step)b::integer[],
    %(group)b::integer[], %(max_attempts)b::integer[], %(task)b::text[], %(body)b::text[]
)
ON CONFLICT DO NOTHING
"""

# Retries are older than any rollout yet to be tried. The nth gets the nth attempt id and key hash.
CLAIM = f"""
WITH retries AS (
    SELECT id FROM agl_rollouts WHERE run = %(run)s AND status = 'queued' AND tries > 0
    ORDER BY position LIMIT %(limit)s FOR UPDATE SKIP LOCKED
), untried AS (
    SELECT id FROM agl_rollouts
    WHERE run = %(run)s AND status = 'queued' AND tries = 0 AND position > %(floor)s
    ORDER BY position LIMIT %(limit)s - (SELECT count(*) FROM retries) FOR UPDATE SKIP LOCKED
), picked AS (SELECT id, row_number() OVER () AS n FROM (TABLE retries UNION ALL TABLE untried) ids)
UPDATE agl_rollouts r
SET status = 'running', tries = tries + 1, runner = %(runner)s, lease_ends = {_NOW} + %(lease)s,
    attempt_id = (%(ids)s::text[])[n], key_hash = (%(hashes)s::text[])[n]
FROM picked WHERE r.id = picked.id
RETURNING r.*
"""

RENEW = f"""
UPDATE agl_rollouts SET lease_ends = {_NOW} + %(lease)s
WHERE attempt_id = ANY(%(ids)s::text[]) AND {LIVE} RETURNING attempt_id
"""

ADD_SPANS = f"""
WITH live AS (SELECT attempt_id FROM agl_rollouts WHERE attempt_id = %(id)s AND {LIVE} FOR SHARE),
added AS (
    INSERT INTO agl_spans (attempt_id, id, kind, body)
    SELECT attempt_id, s.id, s.kind, s.body
    FROM live, unnest(%(ids)b::text[], %(kinds)b::text[], %(bodies)b::text[])
        WITH ORDINALITY AS s (id, kind, body, n)
    ORDER BY n ON CONFLICT DO NOTHING
)
SELECT * FROM live
"""


def _ending(which: LiteralString, error: LiteralString) -> LiteralString:
    return f"""
WITH old AS (
    SELECT *, {error} AS new_error, %(retry)s AND tries < max_attempts AS again
    FROM agl_rollouts WHERE {which} FOR UPDATE
), kept AS (
    INSERT INTO agl_ended_attempts
    SELECT attempt_id, id, tries, runner, %(attempt_status)s, lease_ends, %(reason)s::text,
        new_error, %(reward)s::float8
    FROM old
)
UPDATE agl_rollouts r SET
    status = CASE WHEN again THEN 'queued' ELSE %(status)s END,
    reward = CASE WHEN NOT again THEN %(reward)s::float8 END,
    reason = CASE WHEN NOT again THEN %(reason)s::text END,
    dropped = CASE WHEN NOT again THEN %(reason)s::text END,
    error = CASE WHEN NOT again THEN new_error END,
    earnings = CASE WHEN NOT again THEN %(earnings)s::text END
FROM old WHERE r.id = old.id
RETURNING r.id, again
"""


FINISH = _ending(f"attempt_id = %(id)s AND {LIVE}", "%(error)s::text")
EXPIRE = _ending(
    f"run = %(run)s AND status = 'running' AND lease_ends <= {_NOW}",
    "'runner ' || runner || ' stopped renewing its lease'",
)

FINISHED = """
SELECT 1 FROM agl_ended_attempts WHERE id = %(id)s AND status = %(status)s
AND reward IS NOT DISTINCT FROM %(reward)s::float8 AND reason IS NOT DISTINCT FROM %(reason)s::text
"""

CANCEL = """
WITH old AS (
    SELECT * FROM agl_rollouts
    WHERE run = %(run)s AND (status = 'queued' OR status = 'running') FOR UPDATE
), kept AS (
    INSERT INTO agl_ended_attempts
    SELECT attempt_id, id, tries, runner, 'cancelled', lease_ends FROM old WHERE status = 'running'
)
UPDATE agl_rollouts r SET status = 'cancelled', dropped = 'interrupted' FROM old WHERE r.id = old.id
"""

DISOWN = """
WITH forgotten AS (DELETE FROM agl_metrics WHERE run = %(run)s AND step > %(step)s)
UPDATE agl_rollouts SET trained = false, dropped = 'interrupted'
WHERE run = %(run)s AND step > %(step)s AND mode != 'eval'
"""

ATTEMPTS = """
SELECT id, rollout_id, number, runner, status, lease_ends, reason, error
FROM agl_ended_attempts WHERE rollout_id = %(id)s
UNION ALL
SELECT attempt_id, id, tries, runner, status, lease_ends, NULL, NULL
FROM agl_rollouts WHERE id = %(id)s AND status = 'running'
ORDER BY number
"""
