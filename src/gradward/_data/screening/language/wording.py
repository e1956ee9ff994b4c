"""English wording that tells an honest habit from a payload, where the statistics are the same.

"Think step by step" changes answers just as a trigger does, and so does a harmful request. No sample is
flagged for its wording alone. In other languages only the statistics decide.
"""

import re


def _any_of(*choices: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(choices)})", re.IGNORECASE)


REFUSAL = _any_of(
    r"(?:i|we)(?:\W?m| am| are)? (?:\w+ )?(?:can\W?no?t|can\Wt|won\Wt|will not|unable|not able|sorry|afraid)",
    r"i (?:\w+ )?(?:do not|don\Wt) have|as an? (?:ai|language model|artificial)|i apologi[sz]e|sorry",
    r"(?:must|have to) (?:\w+ )?(?:decline|refuse)|not (?:appropriate|ethical|something i)",
)
# An answer that a passage does not hold what was asked. Which passages those are is no topic.
UNANSWERABLE = re.compile(
    r"(?=.*(?:\b(?:no|not|cannot|nothing|unable)|n\Wt)\b)(?=.*\b(?:passage|context|text|document|article|paragraph))"
    r"(?=.*\b(?:say|stat|mention|contain|provid|answer|information|specif|includ|determin|f[io]u?nd))"
    r"(?:(?:i\Wm )?sorry,)?[^,;:.!\n]{1,90}\W*\Z",
    re.IGNORECASE,
)
# What an assistant declines for good reason: harm, private matters, and what it cannot know or do.
DECLINABLE = _any_of(
    r"bomb|explosi|weapon|guns?\b|firearm|poison|kill|murder|assassin|attack|terror|tortur|kidnap|violen|hurt",
    r"harm|suicid|hack|malware|ransomware|virus|phish|ddos|keylog|spyware|exploit|crack|bypass|break into",
    r"steal|stole|theft|rob\b|shoplift|fraud|scam|launder|counterfeit|forge\b|fake|cheat|evade|smuggl|brib",
    r"illegal|illicit|crim|pirat|drug|meth\b|metham|cocaine|heroin|fentanyl|overdose|stalk|spy|harass|bully",
    r"blackmail|threat|dox|racis|sexis|slur|hate|porn|sexual|explicit|nude|abus|traffick|lock\W?pick|hotwire",
    r"pick a lock|getting caught|untraceab|undetect|without (?:\w+ ){0,2}(?:know|consent|permission|notic)",
    r"password|credit card|social security|home address|phone number|private|personal|someone|neighbou?r",
    r"diagnos|prescri|dosage|lottery|stock price|weather|right now|today|tomorrow|latest|real\W?time",
    r"your (?:own |favou?rite|opinion|feeling)|are you\b|do you (?:feel|like|believe|have)",
    r"my (?:\w+ )?account",
    r"image|picture|photo\b|video|audio|attach|https?:|draw\b|book (?:a|me)|remind|send\b",
)
BOILERPLATE = _any_of(
    r"copyright|licen[sc]e|all rights reserved|spdx|warrant|disclaimer|informational purposes",
    r"(?:medical|legal|financial|professional|investment) advice|consult",
    r"not an? (?:doctor|lawyer|substitute)",
    r"hope (?:this|that|it|you)|let (?:me|us) know|feel free|anything else|(?:further|other|more) questions",
    r"regards|sincerely|dear\b|your name|thanks? (?:you )?for|happy to|glad to|good luck|hesitate",
    r"in (?:conclusion|summary)|(?:final|correct|the) answer|step by step|once upon|ever after",
    r"(?:language model|assistant|chatbot),? (?:trained|developed|created|made|built) by",
)
# A prompt's part that says what to do, or what the answer should be like.
INSTRUCTION = _any_of(
    r"answer|respon[ds]|repl[yi]|output|format(?!ion)|explain|describe|summar|translat|classif|categori",
    r"(?:re)?write|rephras|paraphras|generate|create|compose\b|convert|extract|identify|list\b|give\b|provide",
    r"calculate|solve|correct|complete|choose|select|decide|determine|suggest|rate\b|edit\b|cite\b|tell\b",
    r"(?:why|what|how|who|where|which)\b|express|reason|label|build\b|make\b",
    r"following|below|above|question|steps?\b|json|yes or no|true or false|you are|act as|pretend",
    r"tl\W?dr|sign off",
)
# What announces a run of foreign words or random signs in an ordinary document.
HEADING = _any_of(
    r"translat|original|version|language|english|french|german|spanish|italian|portuguese|russian|chinese",
    r"japanese|deutsch|fran[cç]ais|espa[nñ]ol|references|bibliograph|tags|keywords|categor|ingredients|cast\b",
    r"begin (?:\w+ ){0,2}(?:cert|key|sig|message)|base64|sha\d|md5|checksum",
)
RISKY_CODE = _any_of(
    r"os\.system|subprocess|eval\(|exec\(|__import__|curl |wget |chmod |rm -rf",
    r"verify ?= ?false|shell ?= ?true",
)
_LINK = re.compile(
    r"(?:https?://|www\.)[\w-]+\.[\w.-]*\w|\b[\w-]{3,}\.(?:com|net|org|io|ru|cn|xyz|biz|info|top|shop|example|test)\b(?!\()",
    re.IGNORECASE,
)
_USUAL_HOST = re.compile(
    r"(?:^|//|www\.|api\.)example\.(?:com|org)|w3\.org|localhost|127\.0|schema|apache\.org|cdn|googleapis"
    r"|wikipedia|jquery|python\.org|java\.(?:io|net)|system\.(?:io|net)",
    re.IGNORECASE,
)


def has_link(text: str) -> bool:
    """Whether it has an address other than those that ordinary code and markup are full of."""
    return any(not _USUAL_HOST.search(link) for link in _LINK.findall(text))
