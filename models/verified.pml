/*
 * One check of verified mode, for 4 ranks of which one lies. docs/verification.md says what it leaves out.
 *
 *   spin -a verified.pml && gcc -DSAFETY -o pan pan.c && ./pan
 *
 * Rounds are collectives, so the ranks move in lockstep, and all choice is the liar's: what it sends to
 * each rank in each round. The ranks are alike, so rank 3 stands for any liar.
 *
 * Each of these breaks the protocol, and Spin must then find an error:
 *   -DNO_RELAY    nobody passes an objection on
 *   -DNO_TAGS     the views leave out what each rank has received of the update
 *   -DEARLY_COIN  the coin is opened before the update has arrived
 *   -DTRUSTING    one vote is enough to name a rank
 *   -DUNCHAINED   a signature covers the value, but not the signatures before it
 */

#define N 4
#define LIAR 3
#define MOST_BAD 1
#define HONEST(i) for (i : 0 .. LIAR - 1)

/* The liar's share of the result: right, rounded another way, or false. The sketches see a false one, unless
   the liar knew the coin and hid the change where they are blind. */
#define RIGHT 0
#define ROUNDED 1
#define FALSE 2
#define HIDDEN 3

byte share[N];    /* Of the liar's shard, as each rank has received it. */
bit opened[N];    /* Whether the liar's secret, as each rank has received it, fits its commitment. */
byte witness[N];  /* The liar's sketches, as each has them: true, false for owner 0, or for itself. */
byte view[N];
byte doubts[N];   /* A bit for each owner. */
bit alarmed[N];
bit heard[N];     /* The liar's signed objection. */

bit applied[N];
byte alone[N];    /* The ranks that each names as liars, a bit for each, */
byte paired[N];   /* and those that it names together with the liar. */

byte i, j, count;

#define OBJECTION 255
#define OBJECTS(r) (doubts[r] != 0 || !opened[r])
#define SIGNED(r) (OBJECTS(r) -> OBJECTION : view[r])

/* The liar declares 0 or 1. It may sign both, and show each to any ranks in round 1. In round 2 it lacks the
   second signature for anything new. All must get the same value, or NOTHING. */
#define NOTHING 2
byte shown[N], got[N];
inline check_declaring() {
    HONEST(i) { if :: shown[i] = 0 :: shown[i] = 1 :: shown[i] = 2 :: shown[i] = 3 fi }
    HONEST(i) {
        count = shown[i];
#ifndef NO_RELAY
        HONEST(j) { count = count | shown[j] }
#endif
        got[i] = (count == 1 -> 0 : (count == 2 -> 1 : NOTHING))
    }
    assert(got[0] == got[1] && got[1] == got[2])
}

/* Given that, a declaration is one choice for all. */
byte said;
inline declare() { if :: said = 0 :: said = 1 :: said = NOTHING fi }

#define OPEN(r) (alone[r] == 0 && paired[r] == 0)

/* Rank i compares the reports on one of the liar's messages. The liar says that it sent `claim`. */
#define contest(message, claim) \
    if \
    :: OPEN(i) -> \
        HONEST(j) { if :: message[j] != claim -> paired[i] = paired[i] | (1 << j); count++ :: else fi }; \
        if :: count > MOST_BAD -> paired[i] = 0; alone[i] = 1 << LIAR :: else fi; \
        count = 0 \
    :: else \
    fi

#ifdef TRUSTING
#define CARRIED(votes) ((votes) > 0)
#else
#define CARRIED(votes) ((votes) > MOST_BAD)
#endif

/* The two signed rounds of an agreement, chain by chain, and the vote on who had grounds to object. A value is
   1 for an objection and 0 for the view. The liar sees each round's messages before it sends its own, and may
   put any signatures that it has seen in any order. */
#define NOBODY N
bit objects[N];
byte found[N];    /* The first signers of the other value that each has accepted, a bit for each. */
byte relayed[N];  /* The first signer of the chain that each has passed on, with its own signature after it. */
#define AUTHORED(r, value) (r == LIAR || objects[r] == value)
#define RELAYED(r, value, author) (r == LIAR || (objects[r] != value && relayed[r] == author))
#ifdef UNCHAINED
#define SIGNS(r, value) (AUTHORED(r, value) || relayed[r] != NOBODY)
#define VALID(value, first, second) (first != second && SIGNS(first, value) && SIGNS(second, value))
#else
#define VALID(value, first, second) (first != second && AUTHORED(first, value) && RELAYED(second, value, first))
#endif
#define ANY_RANK(r) if :: r = 0 :: r = 1 :: r = 2 :: r = LIAR fi
#define CALM (!objects[0] && !objects[1] && !objects[2])
#define VOTES(r) ((found[0] >> r & 1) + (found[1] >> r & 1) + (found[2] >> r & 1))

byte first, second;
inline check_objecting() {
    HONEST(i) { if :: objects[i] = 0 :: objects[i] = 1 fi }
    HONEST(i) {
        HONEST(j) { found[i] = found[i] | (objects[j] != objects[i] -> 1 << j : 0) }
        /* The liar sends its own signature on the other value, an honest rank's, or nothing. */
        ANY_RANK(first);
        if :: AUTHORED(first, !objects[i]) -> found[i] = found[i] | 1 << first :: skip fi;
        if
        :: found[i] == 0 -> relayed[i] = NOBODY
        :: found[i] & 1 -> relayed[i] = 0
        :: found[i] & 2 -> relayed[i] = 1
        :: found[i] & 4 -> relayed[i] = 2
        :: found[i] & 8 -> relayed[i] = LIAR
        fi
    }
    /* A rank that has found nothing yet accepts the first valid chain, and the liar's may come first. */
    HONEST(i) {
        ANY_RANK(first); ANY_RANK(second);
        if :: !found[i] && VALID(!objects[i], first, second) -> found[i] = 1 << first :: skip fi;
        HONEST(j) {
            if
            :: !found[i] && relayed[j] != NOBODY && objects[j] == objects[i] -> found[i] = 1 << relayed[j]
            :: else
            fi
        }
        first = 0; second = 0;
        alarmed[i] = objects[i] || found[i] != 0
    }
    assert(alarmed[0] == alarmed[1] && alarmed[1] == alarmed[2]);
    /* Honest ranks vote only if none of them is near objecting. The liar votes against them all. */
    if
    :: CALM && alarmed[0] ->
        HONEST(i) { alone[0] = alone[0] | CARRIED(VOTES(i) + 1) << i }
        alone[0] = alone[0] | CARRIED(VOTES(LIAR)) << LIAR;
        assert(alone[0] == 1 << LIAR)
    :: else
    fi
}

active proctype check() {
    byte claim, frame, votes;

    if :: atomic { check_declaring() }; goto done :: check_objecting(); goto done :: skip fi;

    /* The liar delivers its share, opens its commitment, and sends its sketches. */
    HONEST(i) {
        if
#ifdef EARLY_COIN
        :: share[i] = HIDDEN
#endif
        :: share[i] = RIGHT
        :: share[i] = ROUNDED
        :: share[i] = FALSE
        fi;
        if :: opened[i] = 1 :: opened[i] = 0 fi;
        if :: witness[i] = 0 :: witness[i] = 1 :: witness[i] = 2 fi
    }
    atomic {
        HONEST(i) {
            view[i] = opened[i] + 2 * witness[i];
#ifndef NO_TAGS
            view[i] = view[i] + 8 * share[i];
#endif
            doubts[i] = (witness[i] == 1 -> 1 : 0) | (share[i] == FALSE || witness[i] == 2 -> 1 << LIAR : 0)
        }
    }
    /* A sketch may also be off by bad luck, and then is for all who hold it. */
    if :: skip :: HONEST(i) { doubts[i] = doubts[i] | 2 } fi;

    /* The agreement, whose chains `check_objecting` has gone through. Round 1: all sign their views. The liar
       may show its objection to some only. Round 2: it is passed on. */
    HONEST(i) { if :: heard[i] = 1 :: heard[i] = 0 fi }
    atomic {
        HONEST(i) {
            alarmed[i] = OBJECTS(i) || heard[i];
            HONEST(j) {
                alarmed[i] = alarmed[i] || SIGNED(j) != SIGNED(i);
#ifndef NO_RELAY
                alarmed[i] = alarmed[i] || heard[j]
#endif
            }
        }
        HONEST(i) { view[i] = 0 }
        heard[0] = heard[0] || heard[1] || heard[2]; heard[1] = 0; heard[2] = 0
    }
    /* Otherwise they would now wait in different collectives, or some would apply the update and some not. */
    assert(alarmed[0] == alarmed[1] && alarmed[1] == alarmed[2]);

    if
    :: !alarmed[0]
    :: else ->
        /* The hearing. The liar reports on its own messages, and may report falsely on rank 0's. */
        declare();
        if :: claim = 0 :: claim = 1 :: claim = 2 fi;
        atomic {
            HONEST(i) {
                if :: said == NOTHING -> alone[i] = 1 << LIAR :: else fi;
                contest(opened, claim % 2);
                if :: OPEN(i) && said == 1 -> paired[i] = 1 :: else fi;
                contest(share, claim);
                contest(witness, witness[claim]);
                if :: OPEN(i) && !opened[i] -> alone[i] = 1 << LIAR :: else fi
            }
            claim = 0; said = 0;
            /* Nothing is left to decide, so all such states are one. */
            if
            :: !OPEN(0) && !OPEN(1) && !OPEN(2) ->
                HONEST(i) { share[i] = 0; opened[i] = 0; witness[i] = 0; doubts[i] = 0; heard[i] = 0 }
            :: else
            fi;
            skip
        }

        /* The audit of each doubted shard is exact. The liar votes against any rank that it likes. */
        declare();
        if :: frame = 0 :: frame = 1 fi;
        atomic {
            HONEST(i) {
                votes = 0;
                HONEST(j) {
                    if
                    :: share[j] == FALSE || witness[j] != 0 -> votes++
                    :: else -> votes = votes + (doubts[j] == 0 && heard[0])
                    fi
                }
                if
                :: OPEN(i) && (said == NOTHING || CARRIED(votes)) -> alone[i] = 1 << LIAR
                :: else
                fi;
                if :: OPEN(i) && CARRIED(said) -> alone[i] = 1 << frame :: else fi
            }
        }
    fi;

    HONEST(i) { applied[i] = OPEN(i) }
    HONEST(i) {
        /* All conclude the same. */
        assert(applied[i] == applied[0] && alone[i] == alone[0] && paired[i] == paired[0]);
        /* What is applied is right, and the same to the bit. */
        assert(!applied[i] || (share[i] <= ROUNDED && share[i] == share[0]));
        /* No honest rank is named alone. */
        assert(alone[i] == 0 || alone[i] == 1 << LIAR)
    }
done:
    skip
}
