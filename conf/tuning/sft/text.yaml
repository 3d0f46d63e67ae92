teacher: answers
