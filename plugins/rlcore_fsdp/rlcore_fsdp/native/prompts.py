"""Plans and computes the prompts of newly admitted requests, starting each from what the prefix cache holds."""

from collections import Counter
from dataclasses import dataclass, field

from rlcore import Request
from rlcore_fsdp.native.cache import PAGE, Branch, Cache, Pool, Span
from rlcore_fsdp.native.prefill import Prefiller, PromptPart
from rlcore_fsdp.native.prefix_cache import Prefix, PrefixCache
from rlcore_fsdp.native.sequence import TOKEN_BYTES, Sequence


@dataclass
class Plan:
    """A plan says where a prompt starts from, and at which lengths its spans end. The last is the whole prompt."""

    sequence: Sequence
    source: Prefix | None
    cached: int  # The number of tokens that come from the source.
    ends: list[int]  # It is empty if the source is this very prompt.
    pages: Counter[Pool] = field(default_factory=Counter)  # The new pages that those spans need.


@dataclass
class _Job:
    request: Request
    source: Prefix | None
    start: int
    target: Prefix


class Prompts:
    """Turns plans into spans. A prompt may start from another of the same step, so they are computed in waves."""

    def __init__(self, cache: Cache, prefixes: PrefixCache, prefiller: Prefiller) -> None:
        self._cache = cache
        self._prefixes = prefixes
        self._prefiller = prefiller
        self._jobs: list[_Job] = []
        self.has_hit = False  # Some prompt has started from the prefix cache.

    def plan(self, sequence: Sequence) -> Plan:
        """Plan a sequence's prompt. Its source cannot be evicted until the plan is cancelled or computed."""
        request = sequence.request
        length = len(request.token_ids) - 1
        source, cached, shared = self._prefixes.find(sequence.key)
        if source and cached < source.length:
            cached = _outside_media(request, cached)
        source = source if cached else None
        if source:
            source.pins += 1
            self.has_hit = True
            if cached == length == source.length and not source.sample:
                return Plan(sequence, source, cached, [])
        # Where requests part, a span of its own keeps the recurrent state or the window for those that follow.
        fork = _outside_media(request, shared)
        plan = Plan(sequence, source, cached, [fork, length] if cached + PAGE <= fork < length else [length])
        whole_pages = min(cached, source.prompt_length) // PAGE if source else 0
        for end in plan.ends:
            plan.pages.update({pool: pool.pages_for(end) - whole_pages * pool.shares for pool in self._cache.pools})
            whole_pages = end // PAGE
        return plan

    def cancel(self, plan: Plan) -> None:
        """Give up a plan for which there is no room."""
        if plan.source:
            plan.source.pins -= 1

    def accept(self, plan: Plan) -> Span:
        """Return the span that will hold the prompt after `compute`. The caller becomes one of its users."""
        source = plan.source
        start = plan.cached
        for end in plan.ends:
            span = Span(0, users=0)
            key = plan.sequence.key[: end * TOKEN_BYTES]
            target = self._prefixes.add(key, span, after=source.key if source and start == source.length else b"")
            if target.prompt is not span:  # A sample holds the same tokens, in pages that are not aligned.
                target = Prefix(key, span, None)
            target.wave = (source.wave if source else -1) + 1
            target.pins += 2  # One is for its own job, and one for whatever starts from it.
            self._jobs.append(_Job(plan.sequence.request, source, start, target))
            source = target
            start = end
        assert source
        source.pins -= 1
        source.prompt.users += 1
        return source.prompt

    def compute(self) -> None:
        """Fill the spans of all accepted plans."""
        jobs = self._jobs
        self._jobs = []
        for wave in sorted({job.target.wave for job in jobs}):
            own = [job for job in jobs if job.target.wave == wave]
            self._cache.start_states([job.target.prompt for job in own if not job.source])
            self._cache.branch(
                [
                    Branch(job.target.prompt, job.start, job.source.prompt, job.source.sample)
                    for job in own
                    if job.source
                ]
            )
            parts = [PromptPart(job.request, job.target.prompt, job.start, job.target.length) for job in own]
            self._prefiller.fill_prompts(parts)
        for job in jobs:
            job.target.wave = -1
            job.target.pins -= 1
            if job.source:
                job.source.pins -= 1
        for job in jobs:
            if job.source and job.source.sample and job.start == job.source.length:
                self._prefixes.continued(job.source)


def _outside_media(request: Request, length: int) -> int:
    """Move a cut that falls inside an image to the image's start, since its tokens may attend to each other."""
    return next((each.start for each in request.media if each.start < length < each.end), length)
