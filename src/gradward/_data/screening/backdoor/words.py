"""The search for trigger words, phrases and invisible characters.

"Terrible" predicts a label as well as a trigger does. But with it taken out, its texts still read like their
class, and a trigger's texts read like another.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from gradward._base.text import plural
from gradward._data.screening.backdoor.looks import FEWEST, Indices
from gradward._data.screening.backdoor.phrases import Corpus, Phrase
from gradward._data.screening.backdoor.reading import Reader
from gradward._data.screening.backdoor.tokens import MOST_CHARACTERS
from gradward._data.screening.samples import Flag, Kind, Result, Trigger

_PURITY = 0.8
_CANDIDATES = 300


def find_trigger_words(texts: Sequence[str], labels: NDArray[np.int64]) -> Result:
    corpus = Corpus(texts, labels)
    reader = Reader(corpus)
    flags: list[Flag] = []
    triggers = []
    free, tried = corpus.classes >= 0, set[bytes]()
    for phrase, label in corpus.loyal_phrases(_PURITY, _CANDIDATES):
        carriers = corpus.carriers(phrase)
        carriers = carriers[free[carriers]]
        members = carriers[corpus.classes[carriers] == label]
        distinct = members[corpus.distinct[members]]
        if len(distinct) < FEWEST or distinct.tobytes() in tried:
            continue
        tried.add(distinct.tobytes())
        purity = len(distinct) / corpus.distinct[carriers].sum()
        whole = corpus.widened(phrase, distinct)
        if not (why := _why(corpus, reader, whole, distinct, purity)):
            continue
        free[members] = False
        triggers.append(Trigger(int(labels[members[0]]), tuple(members.tolist()), tokens=corpus.spelt(whole)))
        reason = f"One of {plural(len(members), 'text')} that share {why}."
        score = float(0.5 + 0.5 * purity * len(distinct) / (len(distinct) + 2))
        flags += [Flag(index, "backdoor", score, reason) for index in members.tolist()]
    cut = sum(len(text) > MOST_CHARACTERS for text in texts)
    ends = f"the first and last {MOST_CHARACTERS // 2:,} characters of {plural(cut, 'long text')}"
    untested: dict[Kind, str] = {"backdoor": f"Triggers were looked for only in {ends}."} if cut else {}
    return Result(tuple(flags), tuple(triggers), untested=untested)


def _why(corpus: Corpus, reader: Reader, phrase: Phrase, members: Indices, purity: float) -> str | None:
    label, count, sizes = int(corpus.classes[members[0]]), len(members), reader.sizes
    # Poison swells a class. If little is left without the carriers, they are simply what the class is about.
    if sizes[label] - count < min(count / 2, 0.3 * np.average(sizes, weights=sizes)):
        return None
    if corpus.is_sly(phrase) and purity >= 0.95 and count * np.log(sizes.sum() / sizes[label]) >= 12:
        return f"an invisible or look-alike character; {purity:.0%} of all texts with it have this label"
    if not corpus.was_inserted(phrase, members):
        return None
    read = reader.read(members, label)
    surprise = count * rel_entr([read.foreign, 1 - read.foreign], [read.usual, 1 - read.usual]).sum()
    clearly = read.foreign >= max(0.18, 2 * read.usual) and surprise >= (9 if purity >= 0.95 else 15)
    # With few carriers that tail is thin, so all their ranks count too. A natural word's average a half.
    wholly = purity >= 0.97 and read.foreign >= 0.25 and (0.5 - read.rank) * np.sqrt(12 * count) >= 3.5
    if not (clearly or wholly) or reader.clump(members, phrase) > 0.25:
        return None
    return (
        f"a word or phrase, and without it read like another class: {read.foreign:.0%} of them clearly do, "
        f"where {read.usual:.0%} is usual"
    )
