brrm:
  about: Branch, then rethink, in two turns
grpo:
  about: Plain GRPO on a one-turn judge, with no criteria and standard advantages
  set: {procedure: direct, advantage: standard}
direct:
  about: The same one-turn judge, with BR-RM's leave-one-out advantages
  set: {procedure: direct}
branch-only:
  about: Turn 1 gives the verdict, and there is no second turn
  set: {procedure: branch_only}
no-branching:
  about: Two turns over all criteria, with none picked
  set: {procedure: no_branching}
one-turn:
  about: Both steps in one turn
  set: {procedure: one_turn}
no-format-penalty:
  about: A malformed trace costs the same as a wrong verdict
  set: {rewards: {malformed: null}}
graded:
  about: The verdict is a grade from -3 to 3, and costs its distance from the label's
  set: {graded: true}
