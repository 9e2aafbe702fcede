"""`swb bench`: measures real daemons in a throwaway folder."""
