"""The token tree (a trie of a batch's sequences), and attention and recurrent layers over it."""
